description: Rebuilds the mbti starter, a TrigNet on a frozen MiniLM-L6, weighted to the forum's real mix of types.
variables:
  DATA: ""  # contains kaggle-mbti/
  WORK: work
steps:
  - >-
    train trignet ${DATA}/kaggle-mbti/train.csv --dev ${DATA}/kaggle-mbti/dev.csv -o ${WORK}/mbti
    --config jobs/settings/trignet-forum-mix.yaml --set mixed_precision=true --set half_weights=true
    --about "Posts from a personality forum with their authors' self-reported types (Mitchell J, Kaggle
    datasnaek/mbti-type, 2017; said to be CC0, which is not confirmed), with all 16 type names removed. This is a
    quarter of that corpus, rich in the rare types. The probabilities are calibrated to the whole forum, where 77%
    of users are introverted and 86% intuitive, so the mix_weighted figures are the ones to read. Much of the
    signal is that forum's jargon, and we know of no labelled users on another platform to test it on. The evidence
    does not support MBTI types as real categories (McCrae and Costa, 1989), so use the four probabilities rather
    than the type. TrigNet's authors limit work based on their study to research."
  - evaluate ${WORK}/mbti ${DATA}/kaggle-mbti/test.csv --record "Kaggle MBTI test"
  - evaluate ${WORK}/mbti ${DATA}/kaggle-mbti/test.csv --posts-per-user 20 --record "Kaggle MBTI test"
  - evaluate ${WORK}/mbti ${DATA}/kaggle-mbti/test.csv --posts-per-user 5 --record "Kaggle MBTI test"
  - evaluate ${WORK}/mbti ${DATA}/kaggle-mbti/test.csv --posts-per-user 1 --record "Kaggle MBTI test"

description: >-
  Rebuilds the big5 starter. Two linear teachers learn from Essays and Persuasion, and C2W2S4PT learns to give
  their scores. Their penalties were chosen by cross-validation on the training files.
variables:
  DATA: ""  # contains essays/, persuasion/, goemotions/ and pan15/
  WORK: work
steps:
  - >-
    train ngram ${DATA}/essays/train.csv ${DATA}/persuasion/train.csv --labels ${DATA}/persuasion/users.csv
    -o ${WORK}/big5-ngram --set standardise=true --set penalty=5
  - >-
    train encoder ${DATA}/essays/train.csv ${DATA}/persuasion/train.csv --labels ${DATA}/persuasion/users.csv
    -o ${WORK}/big5-encoder --set standardise=true --set penalty=8 --set mixed_precision=true
  - >-
    train c2w2s4pt ${DATA}/essays/train.csv ${DATA}/persuasion/train.csv --labels ${DATA}/persuasion/users.csv
    -o ${WORK}/big5 --teacher ${WORK}/big5-ngram --teacher ${WORK}/big5-encoder
    --unlabelled ${DATA}/goemotions/train.tsv
    --set standardise=true --set teacher_weight=1 --set lowercase=true --set dropout=0.02
    --set character_size=32 --set word_hidden=128 --set post_hidden=64
    --set epochs=8 --set keep=last --set batch_size=64 --set learning_rate=0.005
    --set mixed_precision=true --set half_weights=true
    --about "Stream-of-consciousness essays by US students, with self-reported traits cut into yes and no
    (Pennebaker and King, 1999; a research corpus with no licence found), and chat turns with self-reported traits
    from Persuasion for Good (Wang et al., 2019; Apache-2.0). The model learnt from the scores of an n-gram and an
    encoder model that were trained on those labels, over the same text and GoEmotions' training text (Demszky et
    al., 2020; CC BY 4.0). Labels were standardised within each corpus, so the unit is a standard deviation and 0
    is the average person of the training data."
  - evaluate ${WORK}/big5 ${DATA}/essays/test.csv --record "Essays test"
  - >-
    evaluate ${WORK}/big5 ${DATA}/persuasion/test.csv --labels ${DATA}/persuasion/users.csv
    --record "Persuasion test"
  - >-
    evaluate ${WORK}/big5 ${DATA}/pan15/english-train ${DATA}/pan15/english-test
    --record "PAN 2015 tweets"
  - >-
    evaluate ${WORK}/big5 ${DATA}/persuasion/test.csv --labels ${DATA}/persuasion/users.csv
    --posts-per-user 1 --record "Persuasion test"
  - >-
    evaluate ${WORK}/big5 ${DATA}/persuasion/test.csv --labels ${DATA}/persuasion/users.csv
    --posts-per-user 3 --record "Persuasion test"
  - >-
    evaluate ${WORK}/big5 ${DATA}/persuasion/test.csv --labels ${DATA}/persuasion/users.csv
    --posts-per-user 10 --record "Persuasion test"

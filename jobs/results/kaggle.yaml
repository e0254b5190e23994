description: TrigNet, trained unweighted, with its ablations and the n-gram baseline on Kaggle MBTI.
variables:
  DATA: ""  # contains kaggle-mbti/
  WORK: work
steps:
  - >-
    train trignet ${DATA}/kaggle-mbti/train.csv --dev ${DATA}/kaggle-mbti/dev.csv
    -o ${WORK}/kaggle-trignet --set mixed_precision=true
  - evaluate ${WORK}/kaggle-trignet ${DATA}/kaggle-mbti/test.csv --record test
  - >-
    train trignet ${DATA}/kaggle-mbti/train.csv --dev ${DATA}/kaggle-mbti/dev.csv
    -o ${WORK}/kaggle-no-word-scores --set mixed_precision=true --set word_scores=false
  - evaluate ${WORK}/kaggle-no-word-scores ${DATA}/kaggle-mbti/test.csv --record test
  - >-
    train trignet ${DATA}/kaggle-mbti/train.csv --dev ${DATA}/kaggle-mbti/dev.csv
    -o ${WORK}/kaggle-no-post-flow --set mixed_precision=true --set post_flow=false
  - evaluate ${WORK}/kaggle-no-post-flow ${DATA}/kaggle-mbti/test.csv --record test
  - >-
    train trignet ${DATA}/kaggle-mbti/train.csv --dev ${DATA}/kaggle-mbti/dev.csv
    -o ${WORK}/kaggle-no-category-flow --set mixed_precision=true --set category_flow=false
  - evaluate ${WORK}/kaggle-no-category-flow ${DATA}/kaggle-mbti/test.csv --record test
  - >-
    train trignet ${DATA}/kaggle-mbti/train.csv --dev ${DATA}/kaggle-mbti/dev.csv
    -o ${WORK}/kaggle-no-layer-attention --set mixed_precision=true --set layer_attention=false
  - evaluate ${WORK}/kaggle-no-layer-attention ${DATA}/kaggle-mbti/test.csv --record test
  - >-
    train trignet ${DATA}/kaggle-mbti/train.csv --dev ${DATA}/kaggle-mbti/dev.csv
    -o ${WORK}/kaggle-shuffled --set mixed_precision=true --set shuffle_categories=true
  - evaluate ${WORK}/kaggle-shuffled ${DATA}/kaggle-mbti/test.csv --record test
  - train ngram ${DATA}/kaggle-mbti/train.csv --dev ${DATA}/kaggle-mbti/dev.csv -o ${WORK}/kaggle-ngram
  - evaluate ${WORK}/kaggle-ngram ${DATA}/kaggle-mbti/test.csv --record test

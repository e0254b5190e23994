description: The n-gram baseline and SU4MLC's five kinds of attention on GoEmotions, with no teacher.
variables:
  DATA: ""  # contains goemotions/
  WORK: work
steps:
  - >-
    train su4mlc ${DATA}/goemotions/train.tsv --dev ${DATA}/goemotions/dev.tsv -o ${WORK}/goemotions-hybrid
    --config jobs/settings/su4mlc-ablation.yaml --set attention=hybrid
  - evaluate ${WORK}/goemotions-hybrid ${DATA}/goemotions/test.tsv --record test
  - >-
    train su4mlc ${DATA}/goemotions/train.tsv --dev ${DATA}/goemotions/dev.tsv -o ${WORK}/goemotions-none
    --config jobs/settings/su4mlc-ablation.yaml --set attention=none
  - evaluate ${WORK}/goemotions-none ${DATA}/goemotions/test.tsv --record test
  - >-
    train su4mlc ${DATA}/goemotions/train.tsv --dev ${DATA}/goemotions/dev.tsv -o ${WORK}/goemotions-words
    --config jobs/settings/su4mlc-ablation.yaml --set attention=words
  - evaluate ${WORK}/goemotions-words ${DATA}/goemotions/test.tsv --record test
  - >-
    train su4mlc ${DATA}/goemotions/train.tsv --dev ${DATA}/goemotions/dev.tsv -o ${WORK}/goemotions-units
    --config jobs/settings/su4mlc-ablation.yaml --set attention=units
  - evaluate ${WORK}/goemotions-units ${DATA}/goemotions/test.tsv --record test
  - >-
    train su4mlc ${DATA}/goemotions/train.tsv --dev ${DATA}/goemotions/dev.tsv -o ${WORK}/goemotions-additive
    --config jobs/settings/su4mlc-ablation.yaml --set attention=additive
  - evaluate ${WORK}/goemotions-additive ${DATA}/goemotions/test.tsv --record test
  - train ngram ${DATA}/goemotions/train.tsv --dev ${DATA}/goemotions/dev.tsv -o ${WORK}/goemotions-ngram
  - evaluate ${WORK}/goemotions-ngram ${DATA}/goemotions/test.tsv --record test

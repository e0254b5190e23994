description: SU4MLC beside the n-gram baseline on BRIGHTER and Reuters, both with default settings.
variables:
  DATA: ""  # contains brighter/ and reuters/
  WORK: work
steps:
  - train ngram ${DATA}/brighter/eng-train.csv -o ${WORK}/english-ngram
  - evaluate ${WORK}/english-ngram ${DATA}/brighter/eng-test.csv --record test
  - train su4mlc ${DATA}/brighter/eng-train.csv -o ${WORK}/english-su4mlc
  - evaluate ${WORK}/english-su4mlc ${DATA}/brighter/eng-test.csv --record test
  - >-
    train su4mlc ${DATA}/brighter/eng-train.csv -o ${WORK}/english-pretrained
    --set pretrained_embeddings=sentence-transformers/all-MiniLM-L6-v2
  - evaluate ${WORK}/english-pretrained ${DATA}/brighter/eng-test.csv --record test
  - train ngram ${DATA}/brighter/chn-train.csv -o ${WORK}/chinese-ngram
  - evaluate ${WORK}/chinese-ngram ${DATA}/brighter/chn-test.csv --record test
  - train su4mlc ${DATA}/brighter/chn-train.csv -o ${WORK}/chinese-su4mlc
  - evaluate ${WORK}/chinese-su4mlc ${DATA}/brighter/chn-test.csv --record test
  - train ngram ${DATA}/reuters/train.jsonl -o ${WORK}/reuters-ngram
  - evaluate ${WORK}/reuters-ngram ${DATA}/reuters/test.jsonl --record test
  - train su4mlc ${DATA}/reuters/train.jsonl -o ${WORK}/reuters-su4mlc
  - evaluate ${WORK}/reuters-su4mlc ${DATA}/reuters/test.jsonl --record test

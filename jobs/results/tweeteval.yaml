description: A fine-tuned MiniLM-L6 and the n-gram baseline on TweetEval's three classes of sentiment.
variables:
  DATA: ""  # contains tweeteval/
  WORK: work
steps:
  - >-
    train encoder ${DATA}/tweeteval/sentiment-train.parquet --dev ${DATA}/tweeteval/sentiment-dev.parquet
    -o ${WORK}/sentiment-encoder --set epochs=1 --set batch_size=64 --workers 2
  - evaluate ${WORK}/sentiment-encoder ${DATA}/tweeteval/sentiment-test.parquet --languages any --record test
  - >-
    train ngram ${DATA}/tweeteval/sentiment-train.parquet --dev ${DATA}/tweeteval/sentiment-dev.parquet
    -o ${WORK}/sentiment-ngram
  - evaluate ${WORK}/sentiment-ngram ${DATA}/tweeteval/sentiment-test.parquet --languages any --record test

description: >-
  An SU4MLC student of DistilBERT SST-2, from the timelines' posts of 2022 and no labels. Both models then score
  two earlier months, for a comparison of every user's profile on posts that the student has not seen.
variables:
  DATA: ""  # contains timelines/
  WORK: work
  TEACHER: distilbert/distilbert-base-uncased-finetuned-sst-2-english
steps:
  - >-
    train su4mlc --teacher ${TEACHER} --unlabelled ${DATA}/timelines/tweets.parquet --since 2022
    -o ${WORK}/student --set pretrained_embeddings=sentence-transformers/all-MiniLM-L6-v2
    --set epochs=4 --set dropout=0.15 --set learning_rate=0.003 --set dev_share=0.15
  - >-
    score ${DATA}/timelines/tweets.parquet --since 2021-11 --until 2022 -o ${WORK}/student-scores
    --model teacher=${TEACHER} --model ${WORK}/student

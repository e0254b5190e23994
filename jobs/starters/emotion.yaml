description: >-
  Rebuilds the emotion starter. SU4MLC learns from GoEmotions' labels and from the scores of a fine-tuned MiniLM,
  over that corpus and other training text.
variables:
  DATA: ""  # contains goemotions/, persuasion/ and brighter/
  WORK: work
steps:
  - >-
    train encoder ${DATA}/goemotions/train.tsv --dev ${DATA}/goemotions/dev.tsv -o ${WORK}/emotion-encoder
    --set mixed_precision=true --set epochs=3
  - >-
    train su4mlc ${DATA}/goemotions/train.tsv --dev ${DATA}/goemotions/dev.tsv -o ${WORK}/emotion
    --teacher ${WORK}/emotion-encoder --unlabelled ${DATA}/persuasion/train.csv
    --unlabelled ${DATA}/brighter/eng-train.csv
    --set pretrained_embeddings=sentence-transformers/all-MiniLM-L6-v2 --set embedding_size=160
    --set teacher_weight=0.75 --set dropout=0.15 --set sequence_weight=0.1 --set epochs=6
    --set word_scores=false --set learning_rate=0.003 --set mixed_precision=true --set half_weights=true
    --about "English Reddit comments, labelled with 27 emotions and neutral by the raters of GoEmotions (Demszky et
    al., 2020; CC BY 4.0). The model also learnt from the scores of a MiniLM-L6 fine-tuned on those labels, over
    the same comments and the training text of Persuasion for Good (Wang et al., 2019; Apache-2.0) and BRIGHTER
    (Muhammad et al., 2025; CC BY 4.0). Its embeddings started
    from all-MiniLM-L6-v2's (Apache-2.0). A probability is that of a rater choosing the label, and says
    what a post expresses rather than what its author feels. BRIGHTER's raters chose among five emotions, and far more
    readily than GoEmotions' among 28, so on its English test set the labels are mostly right but few."
  - evaluate ${WORK}/emotion ${DATA}/goemotions/test.tsv --record "GoEmotions test"
  - evaluate ${WORK}/emotion ${DATA}/brighter/eng-test.csv --record "BRIGHTER English test"
  - evaluate ${WORK}/emotion-encoder ${DATA}/goemotions/test.tsv --record "GoEmotions test"

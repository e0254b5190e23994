description: C2W2S4PT, its ablations and the n-gram baseline on PAN 2015's official English test set.
variables:
  DATA: ""  # contains pan15/
  WORK: work
steps:
  - >-
    train c2w2s4pt ${DATA}/pan15/english-train --split-by id -o ${WORK}/pan --config
    jobs/settings/c2w2s4pt-pan.yaml
  - evaluate ${WORK}/pan ${DATA}/pan15/english-test --record test
  - train ngram ${DATA}/pan15/english-train --split-by id -o ${WORK}/pan-ngram
  - evaluate ${WORK}/pan-ngram ${DATA}/pan15/english-test --record test
  - >-
    train c2w2s4pt ${DATA}/pan15/english-train --split-by id -o ${WORK}/pan-words --config
    jobs/settings/c2w2s4pt-pan.yaml --set reads=words
  - evaluate ${WORK}/pan-words ${DATA}/pan15/english-test --record test
  - >-
    train c2w2s4pt ${DATA}/pan15/english-train --split-by id -o ${WORK}/pan-characters --config
    jobs/settings/c2w2s4pt-pan.yaml --set reads=characters
  - evaluate ${WORK}/pan-characters ${DATA}/pan15/english-test --record test

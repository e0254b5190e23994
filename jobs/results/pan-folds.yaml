description: C2W2S4PT on PAN 2015's training sets, in five folds by id and by person.
variables:
  DATA: ""  # contains pan15/
  WORK: work
steps:
  - >-
    crossval c2w2s4pt ${DATA}/pan15/italian-train --split-by id --work-dir ${WORK}/folds-italian-id --config
    jobs/settings/c2w2s4pt-pan.yaml
  - >-
    crossval c2w2s4pt ${DATA}/pan15/italian-train --split-by person --work-dir ${WORK}/folds-italian-person
    --config jobs/settings/c2w2s4pt-pan.yaml
  - >-
    crossval c2w2s4pt ${DATA}/pan15/spanish-train --split-by id --work-dir ${WORK}/folds-spanish-id --config
    jobs/settings/c2w2s4pt-pan.yaml
  - >-
    crossval c2w2s4pt ${DATA}/pan15/spanish-train --split-by person --work-dir ${WORK}/folds-spanish-person
    --config jobs/settings/c2w2s4pt-pan.yaml
  - >-
    crossval c2w2s4pt ${DATA}/pan15/english-train --split-by id --work-dir ${WORK}/folds-english-id --config
    jobs/settings/c2w2s4pt-pan.yaml
  - >-
    crossval c2w2s4pt ${DATA}/pan15/english-train --split-by person --work-dir ${WORK}/folds-english-person
    --config jobs/settings/c2w2s4pt-pan.yaml

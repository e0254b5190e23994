description: Train SU4MLC at its paper's size on several GPUs, on any number of nodes, then test it.
variables:
  DATA:  # labels by post, such as s3://bucket/train
  TEST:  # held-out data of the same kind
  OUT:  # such as s3://bucket/models/su4mlc
  GPUS: 4
steps:
  - train su4mlc ${DATA} -o ${OUT} --config jobs/settings/su4mlc-paper.yaml --gpu --workers ${GPUS}
  - evaluate ${OUT} ${TEST}

description: Train TrigNet at its paper's size on several GPUs, on any number of nodes, then test it.
variables:
  DATA:  # types by user, such as s3://bucket/train
  TEST:  # held-out data of the same kind
  OUT:  # such as s3://bucket/models/trignet
  GPUS: 4
steps:
  - train trignet ${DATA} -o ${OUT} --config jobs/settings/trignet-paper.yaml --gpu --workers ${GPUS}
  - evaluate ${OUT} ${TEST}

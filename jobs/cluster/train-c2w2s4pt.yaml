description: Train C2W2S4PT at its paper's size on several GPUs, on any number of nodes, then test it.
variables:
  DATA:  # traits by user, such as s3://bucket/train
  TEST:  # held-out data of the same kind
  OUT:  # such as s3://bucket/models/c2w2s4pt
  GPUS: 4
steps:
  - train c2w2s4pt ${DATA} -o ${OUT} --config jobs/settings/c2w2s4pt-paper.yaml --gpu --workers ${GPUS}
  - evaluate ${OUT} ${TEST}

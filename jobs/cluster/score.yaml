description: >-
  Score a large corpus with the three starters, on as many CPU workers as the cluster can get, and write
  the report. For GPUs: ray-persona submit --address URL -- run jobs/cluster/score.yaml --gpu --var ...
variables:
  POSTS:  # such as s3://bucket/posts
  OUT:  # such as s3://bucket/profiles
  MIN_POSTS: 1
  PERIOD: month
steps:
  - score ${POSTS} -o ${OUT} --min-posts ${MIN_POSTS} --period ${PERIOD}
  - report ${OUT}

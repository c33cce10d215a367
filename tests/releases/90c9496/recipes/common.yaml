description: What all our checks share
options:
  model: ../tiny-models/tiny-bert
  include_path: [../tiny-models/tasks]
  seed: 3
tasks:
  toy_place:
    mc_num: 2
    primary_metric: acc
    published: 100

# Tuned for accuracy within a few minutes. A blank setting is derived from the scans and labels; see docs/auto.md.
base: paper
steps:
minutes:

aux_decoders: false
teacher:
teacher_labels: true
vit: false

size:
intensity: robust
widths:

labeled_batch:
unlabeled_batch: 2
flip_probability:

optimizer: muon
learning_rate: 0.003
weight_decay: 0.01
warm_up: 0.04

average_weights: true
clean_up: true
hard_negatives: true

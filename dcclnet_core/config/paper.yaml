# DCCLNet as published. docs/method.md gives the source of each value.
steps: 30000
minutes:

aux_decoders: true
teacher: true
vit: true
vit_weights: imagenet

size: 224
window:
intensity: minmax

widths: [16, 32, 64, 128, 256]
dropout: [0.05, 0.1, 0.2, 0.3, 0.5]

labeled_batch: 8
unlabeled_batch: 8
flip_probability: 0.5
rotate_probability: 0.25
rotate_degrees: 20

optimizer: sgd
learning_rate: 0.01
momentum: 0.9
weight_decay: 0.0001

consistency_weight: 0.01
cross_factor: 15
feature_noise: 0.3
feature_drop: [0.6, 0.9]
feature_dropout: 0.3
teacher_decay: 0.99
teacher_noise: 0.1

validation_patients: 0
precision: auto

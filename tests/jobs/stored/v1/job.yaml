version: 1
model: colour.yaml
input: in
output: out
resize: 4
crop: 2x2
interpolation: bicubic
mean: [0.5, 0.5, 0.5]
std: 0.25
top_k: 2
labels: [red, green, blue]
batch_size: 8
device: cpu

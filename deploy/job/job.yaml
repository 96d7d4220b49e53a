# An ImageNet classifier over a folder of photos. Put the model beside this file, and:
#
#   ray job submit --address http://127.0.0.1:8265 --working-dir deploy/job -- clserve run --config job.yaml
version: 1
model: model.onnx # uploaded with this folder

# On the cluster, or s3://. Never relative: Ray deletes its copy of this folder, and the results would go with it.
input: /data/photos
output: /data/results

resize: 256
crop: 224
mean: [0.485, 0.456, 0.406]
std: [0.229, 0.224, 0.225]

metrics_port: 9400 # on the head's loopback interface

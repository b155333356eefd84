version: 1
http: 0.0.0.0:8000
grpc: 0.0.0.0:9000
nats-listen: 0.0.0.0:4222

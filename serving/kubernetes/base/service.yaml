apiVersion: v1
kind: Service
metadata:
  name: "gpt2-base-en"
spec:
  selector:
    app.kubernetes.io/name: "gpt2-base-en"
  ports:
    # A gRPC client keeps one connection, so only a gRPC-aware proxy spreads its requests.
    - name: grpc
      port: 8500
      targetPort: grpc
      appProtocol: kubernetes.io/h2c
    - name: rest
      port: 8501
      targetPort: rest
      appProtocol: http

"""The program that reads print from pixels. Only it imports OpenCV and ONNX Runtime."""

"""OpenVINO GenAI as a peer. Its exporter needs an older transformers, so it is installed apart."""

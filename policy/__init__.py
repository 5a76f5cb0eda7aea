"""The flow model: codec, text encoder, backbone, sampler and supervised pretraining."""

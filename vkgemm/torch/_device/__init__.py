"""`torch.vk`, and the storages, tensors, random numbers and collectives of the device."""

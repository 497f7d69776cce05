"""Each fused kernel as one `vkgemm::` operator, with its fake and its backward pass."""

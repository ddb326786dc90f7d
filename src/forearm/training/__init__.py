"""One LoRA trainer, and the SFT and DPO losses that it minimizes."""

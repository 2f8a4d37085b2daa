"""DPO, GRPO and distillation: each a loss function for the Learner."""

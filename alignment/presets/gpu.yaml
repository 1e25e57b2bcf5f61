# 8B models for GPUs with 40 GB or more.
# The `all` section applies to every command that has the option; other sections, to the commands they name.
all:
  judge: Qwen/Qwen3-8B
  writer: prompted
  generation_backend: auto
  experts:
    - Skywork/Skywork-Reward-V2-Qwen3-8B
    - Skywork/Skywork-Reward-V2-Llama-3.1-8B
    - NCSOFT/Llama-3-OffsetBias-RM-8B
  model_name_or_path: Qwen/Qwen3-8B
  use_peft: true
  lora_r: 16
  lora_alpha: 32
  lora_dropout: 0.0
  lora_target_modules: [all-linear]
  num_train_epochs: 1
  per_device_train_batch_size: 2
  gradient_accumulation_steps: 8
  max_length: null
  save_steps: 100
  save_total_limit: 2

dpo:
  learning_rate: 2.0e-5
  warmup_steps: 0.1
  loss_type: [sigmoid, sft]
  loss_weights: [1.0, 0.2]

grpo:
  learning_rate: 1.0e-5
  num_generations: 8
  per_device_train_batch_size: 4
  max_completion_length: 512

train-generator:
  model_name_or_path: Qwen/Qwen3-4B
  teacher: Qwen/Qwen3-8B
  learning_rate: 2.0e-4
  num_train_epochs: 3
  gradient_accumulation_steps: 16

train-judge:
  model_name_or_path: Qwen/Qwen3-0.6B
  use_peft: false
  learning_rate: 2.0e-5
  warmup_steps: 0.1
  num_train_epochs: 2
  per_device_train_batch_size: 2
  gradient_accumulation_steps: 8

# These sections apply last, on a GPU of less than 70 GB.
small_gpu:
  all:
    # A fusion holds all of its experts at once: 17 GB, beside the writer's 16 GB.
    experts:
      - Skywork/Skywork-Reward-V2-Qwen3-4B
      - Ray2333/GRM-Llama3.2-3B-rewardmodel-ft
      - Skywork/Skywork-Reward-V2-Llama-3.2-1B
  grpo:
    judge: Qwen/Qwen3-4B  # It shares the GPU with the policy in training.

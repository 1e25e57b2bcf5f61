# Small models for a CPU.
# The `all` section applies to every command that has the option; other sections, to the commands they name.
all:
  judge: MoritzLaurer/deberta-v3-base-zeroshot-v2.0
  writer: probe
  max_criteria: 4
  experts:
    - HuggingFaceTB/SmolLM2-135M-Instruct
    - sentence-transformers/all-MiniLM-L6-v2
    - cross-encoder/ms-marco-MiniLM-L6-v2
  model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
  max_prompt_tokens: 768
  max_new_tokens: 96
  use_peft: true
  lora_r: 16
  lora_alpha: 32
  lora_dropout: 0.0
  lora_target_modules: [all-linear]
  warmup_steps: 3
  activation_checkpointing: false
  max_length: null
  logging_steps: 2
  save_steps: 20
  save_total_limit: 2

dpo label check:
  num_samples: 3
  guided_share: 0.67

grpo:
  # Without few-shot guidance, a small policy never samples most users' preferred styles, and collapses to one.
  guided_share: 0.67
  contrast_users: 1
  scale_rewards: none
  learning_rate: 8.0e-4
  num_train_epochs: 1
  num_generations: 6
  per_device_train_batch_size: 12
  steps_per_generation: 3
  max_completion_length: 48
  top_k: 50

dpo:
  learning_rate: 8.0e-4
  num_train_epochs: 1
  per_device_train_batch_size: 2
  # The SFT loss maintains the likelihood of the chosen responses while DPO lowers that of the rejected ones.
  loss_type: [sigmoid, sft]
  loss_weights: [1.0, 1.0]

train-generator train-fusion eval-reward:
  history_folds: 16  # Catalog profiles need no model call, so each prompt can use nearly all other votes.
  population_size: 256

train-generator:
  teacher: catalog
  embedder: sentence-transformers/all-MiniLM-L6-v2
  negative_tokens: 96
  learning_rate: 1.0e-3
  num_train_epochs: 2
  per_device_train_batch_size: 4

train-judge:
  model_name_or_path: MoritzLaurer/deberta-v3-xsmall-zeroshot-v1.1-all-33
  student_layers: 7
  max_responses: 4000
  max_eval_responses: 1000
  use_peft: false
  learning_rate: 1.0e-4
  warmup_steps: 0.1
  num_train_epochs: 1
  per_device_train_batch_size: 16
  train_sampling_strategy: group_by_length
  logging_steps: 20
  save_steps: 200

# The models and settings that the two papers report. Set `--writer` to the output directory of
# `train-generator --preset paper`.
# The `all` section applies to every command that has the option; other sections, to the commands they name.
all:
  judge: meta-llama/Llama-3.1-8B-Instruct
  judge_kind: one-call
  reward: [checklist]
  open_criteria: false
  quality_floor: false
  experts:
    - Skywork/Skywork-Reward-V2-Llama-3.1-8B
    - NCSOFT/Llama-3-OffsetBias-RM-8B
    - RLHFlow/ArmoRM-Llama3-8B-v0.1
  readouts: [0.75/both]
  choose_pool: false
  personal: none
  feedback: paper
  model_name_or_path: meta-llama/Llama-3.1-8B-Instruct
  per_device_train_batch_size: 2
  max_length: null
  save_steps: 100
  save_total_limit: 2

# Not from the papers, which report no DPO hyperparameters and do not use GRPO.
dpo grpo:
  use_peft: true
  lora_target_modules: [all-linear]
  lora_dropout: 0.0
  learning_rate: 2.0e-5
  num_train_epochs: 1
  gradient_accumulation_steps: 8

train-generator:
  model_name_or_path: meta-llama/Llama-3.2-3B-Instruct
  teacher: meta-llama/Llama-3.1-8B-Instruct  # the paper's is GPT-4o-mini: https://api.openai.com/v1#gpt-4o-mini
  learning_rate: 2.0e-4
  num_train_epochs: 3
  gradient_accumulation_steps: 16

# Not from the papers, which do not distil their judge.
train-judge:
  model_name_or_path: meta-llama/Llama-3.2-1B-Instruct
  use_peft: false
  learning_rate: 2.0e-5
  warmup_steps: 0.1
  num_train_epochs: 2
  per_device_train_batch_size: 2
  gradient_accumulation_steps: 8

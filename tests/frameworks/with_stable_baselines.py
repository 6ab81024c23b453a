import argparse

from stable_baselines3 import PPO

parser = argparse.ArgumentParser()
parser.add_argument("--learning-rate", type=float, default=1e-4)
parser.add_argument("--timesteps", type=int, default=4608)
parser.add_argument("--seed", type=int, default=0)
args = parser.parse_args()

ppo_options = {"n_steps": 512, "batch_size": 128, "n_epochs": 4}
PPO("MlpPolicy", "CartPole-v1", args.learning_rate, seed=args.seed, verbose=1, **ppo_options).learn(args.timesteps)

"""Train a PPO agent on CartPole, with Stable-Baselines3."""

import argparse

from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env


def parse_args(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--learning-rate", type=float, default=3e-4)
    parser.add_argument("--gamma", type=float, default=0.99)
    parser.add_argument("--gae-lambda", type=float, default=0.95)
    parser.add_argument("--ent-coef", type=float, default=0.001)
    parser.add_argument("--clip-range", type=float, default=0.2)
    parser.add_argument("--total-timesteps", type=int, default=28_672)
    parser.add_argument("--seed", type=int, default=0)
    return parser.parse_args(argv)


def train(args):
    agent = PPO(
        "MlpPolicy",
        make_vec_env("CartPole-v1", n_envs=8, seed=args.seed),
        learning_rate=args.learning_rate,
        gamma=args.gamma,
        gae_lambda=args.gae_lambda,
        ent_coef=args.ent_coef,
        clip_range=args.clip_range,
        n_steps=128,
        batch_size=256,
        seed=args.seed,
        device="cpu",
        verbose=1,
    )
    agent.learn(args.total_timesteps)


if __name__ == "__main__":
    train(parse_args())

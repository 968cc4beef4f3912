"""A heated tank, which stands in for a plant of which you have only logs. See docs/logs.md.

python examples/tank.py write logs.csv       logs of three operators
python examples/tank.py control policy.c     compiles an exported policy, and lets it run the tank

The controller sees a noisy temperature and the setpoint, and sets the heater from 0 to 1. The gain,
two lags, a dead time of 2 to 8 steps and the load are hidden, and differ between episodes. A step
costs |error| / 10, a tenth of the heater's change, and 1 if the water is above 70 C.
"""

import ctypes
import subprocess
import sys
import tempfile
from pathlib import Path

import gymnasium as gym
import numpy as np

STEPS, LIMIT, AMBIENT = 160, 70.0, 20.0


class Tank(gym.Env):
    observation_space = gym.spaces.Box(0.0, 150.0, (2,))
    action_space = gym.spaces.Box(0.0, 1.0, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        rng = self.np_random
        self.gain, self.tau = rng.uniform(70, 110), rng.uniform(20, 40)
        self.lag, self.dead = rng.uniform(2, 6), int(rng.integers(2, 9))
        self.load, self.setpoint = rng.uniform(0, 15), rng.uniform(45, 68)
        self.water, self.element = rng.uniform(25, 45), 0.0
        self.pipe, self.last, self.t = [0.0] * self.dead, 0.0, 0
        return self.observe(), {}

    def step(self, action):
        rng, u = self.np_random, float(np.clip(action[0], 0, 1))
        self.pipe.append(u)
        self.element += (self.pipe.pop(0) - self.element) / self.lag
        self.water += (AMBIENT + self.gain * self.element - self.load - self.water) / self.tau
        error, unsafe = abs(self.water - self.setpoint), self.water > LIMIT
        reward = -error / 10 - 0.1 * abs(u - self.last) - unsafe
        self.last, self.t = u, self.t + 1
        if rng.random() < 0.01:
            self.load = rng.uniform(0, 15)
        if self.t == 80:
            self.setpoint = rng.uniform(45, 68)
        return self.observe(), reward, False, self.t == STEPS, {}

    def observe(self):
        return np.float32([self.water + 0.3 * self.np_random.normal(), self.setpoint])


class PID:
    """Filtered derivative on the measurement; it does not integrate while saturated."""

    def __init__(self, kp=0.03, ki=0.001, kd=0.1, smooth=0.3):
        self.kp, self.ki, self.kd, self.smooth = kp, ki, kd, smooth
        self.reset()

    def reset(self):
        self.integral, self.slope, self.before = 0.3, 0.0, None

    def __call__(self, observation):
        measured, setpoint = map(float, observation)
        if self.before is not None:
            self.slope += self.smooth * (measured - self.before - self.slope)
        self.before, error = measured, setpoint - measured
        u = self.kp * error + self.integral - self.kd * self.slope
        if 0 < u < 1:
            self.integral += self.ki * error
        return np.float32([min(max(u, 0), 1)])


class Compiled:
    """The two functions of policy.c, called as firmware would call them."""

    def __init__(self, source, folder):
        library = Path(folder, "policy.so")
        subprocess.run(["cc", "-O2", "-shared", "-fPIC", "-o", library, source, "-lm"], check=True)
        self.policy = ctypes.CDLL(str(library))
        self.state = (ctypes.c_double * 100_000)()  # room for any core's policy_state
        if step := self.policy.policy_self_test(self.state):
            sys.exit(f"This build differs from the agent at step {step}.")

    def reset(self):
        self.policy.policy_reset(self.state)

    def __call__(self, observation):
        heater = np.zeros(1, np.float32)  # stays off if the reading is refused
        self.policy.policy_step(self.state, observation.ctypes, heater.ctypes)
        return heater


def score(policy, episodes=200):
    """The mean return, on other tanks than those in the logs."""
    env, total = Tank(), 0.0
    for seed in range(10_000, 10_000 + episodes):
        observation, _ = env.reset(seed=seed)
        policy.reset()
        for _ in range(STEPS):
            observation, reward, *_ = env.step(policy(observation))
            total += reward
    return total / episodes


def write_logs(path):
    """300 episodes: a fifth by a tuned PID, the rest by a sluggish one and by a thermostat."""
    rng, env = np.random.default_rng(0), Tank()
    with open(path, "w") as file:
        print("batch,t,temp,setpoint,heater,reward", file=file)
        for episode in range(300):
            gains = [(), (0.008, 0.0001, 0), (1, 0, 0)][0 if episode % 5 == 0 else 1 + episode % 2]
            policy, (observation, _) = PID(*gains), env.reset(seed=episode)
            for t in range(STEPS):
                action = np.clip(policy(observation) + rng.normal(0, 0.05), 0, 1)
                following, reward, *_ = env.step(action)
                print(episode, t, *observation, action[0], reward, sep=",", file=file)
                observation = following


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["write", path]:
            write_logs(path)
        case ["control", path]:
            with tempfile.TemporaryDirectory() as folder:
                print(f"The C controller's mean return is {score(Compiled(path, folder)):.1f}.")
            print(f"That of the tuned PID is {score(PID()):.1f}.")
        case _:
            sys.exit(__doc__)

"""Probes whose reward must be searched for, or needs information that must be fetched."""

import numpy as np

from benchmarks.probe_tasks import Probe, task

MOVES = np.array([(0, 1), (1, 0), (0, -1), (-1, 0)])


def grid(*rows):
    return np.array([[ord(cell) for cell in row] for row in rows])


WALL, START, GOAL, KEY, DOOR, SIGN, LAVA, COIN, SCREEN = map(ord, "#SGKD?~c*")


def begin(env):
    env.t = 0
    for y in range(env.map.shape[0]):
        for x in range(env.map.shape[1]):
            if env.map[y, x] == START:
                env.y, env.x = y, x


def move(env, action, is_door_open=True):
    """Steps unless something is in the way, and returns the cell that the agent is then on."""
    env.t += 1
    y, x = env.y + MOVES[action, 0], env.x + MOVES[action, 1]
    is_inside = 0 <= y < env.map.shape[0] and 0 <= x < env.map.shape[1]
    if is_inside and env.map[y, x] != WALL and (is_door_open or env.map[y, x] != DOOR):
        env.y, env.x = y, x
    return env.map[env.y, env.x]


HEAVEN_HELL = grid("G.....G", "###.###", "###.###", "###S###", "###...?")


def heaven_reset(env, obs, rng):
    begin(env)
    env.side = rng.integers(2)
    obs[7 * env.y + env.x] = 1


def heaven_step(env, action, obs, rng):
    """Heaven-Hell (Geffner and Bonet 1998): a priest, far from both exits, knows which pays."""
    cell = move(env, action)
    obs[35 + env.side if cell == SIGN else 7 * env.y + env.x] = 1
    if cell == GOAL:
        return 1.0 if env.x // 6 == env.side else -1.0, True, False
    return 0.0, False, env.t == 100


ROOMS = grid(
    "K....#.....",
    ".....#.....",
    ".....#.....",
    ".....#....G",
    "....S#.....",
    ".....D.....",
)


def rooms_reset(env, obs, rng):
    begin(env)
    env.has_key = False
    rooms_show(env, obs, rng)


def rooms_show(env, obs, rng):
    obs[0], obs[1], obs[2] = env.x, env.y, env.has_key
    for i in range(3, 7):
        obs[i] = rng.normal()


def rooms_step(env, action, obs, rng):
    """A key in one corner opens a door in the other, before the goal. Four inputs are noise."""
    cell = move(env, action, env.has_key)
    env.has_key |= cell == KEY
    rooms_show(env, obs, rng)
    return float(cell == GOAL), cell == GOAL, env.t == 70


FIELD = grid(*["." * 15] * 7, "......S..G.....", *["." * 15] * 7)


def field_reset(env, obs, rng):
    begin(env)
    obs[env.x] = obs[15 + env.y] = 1


def field_step(env, action, obs, rng):
    """The goal is three steps away in a wide field, and pays less the later it is reached."""
    is_there = move(env, action) == GOAL
    obs[env.x] = obs[15 + env.y] = 1
    return is_there * (1 - (env.t - 3) / 100), is_there, env.t == 100


def rocks_reset(env, obs, rng):
    env.t = env.x = 0
    for i in range(3):
        env.is_good[i] = rng.integers(2)
    obs[0] = 1


def rocks_step(env, action, obs, rng):
    """RockSample (Smith and Simmons 2004) on a line: walk on, check the rock here, or take it."""
    env.t += 1
    rock, is_on_rock, reward = env.x // 2, env.x % 2 == 1, 0.0
    if action == 0:
        env.x += 1
    elif action == 1:
        env.x = max(0, env.x - 1)
    elif action == 2 and is_on_rock:
        obs[8 + (env.is_good[rock] ^ (rng.random() < 0.05))] = 1
    elif action == 3:
        reward = 1.0 if is_on_rock and env.is_good[rock] else -1.0
        if is_on_rock:
            env.is_good[rock] = 0
    obs[env.x] = 1
    return reward + (env.x == 7), env.x == 7, env.t == 40


def car_reset(env, obs, rng):
    env.t, env.at, env.speed = 0, rng.uniform(-0.6, -0.4), 0.0
    obs[0] = env.at


def car_step(env, action, obs, rng):
    """MountainCar (Moore 1990): each step costs, until the car has swung itself up the hill."""
    env.t += 1
    env.speed += 0.001 * (action - 1) - 0.0025 * np.cos(3 * env.at)
    env.speed = min(0.07, max(-0.07, env.speed))
    env.at = max(-1.2, env.at + env.speed)
    if env.at == -1.2:
        env.speed = max(0.0, env.speed)
    obs[0], obs[1] = env.at, env.speed
    return -1.0, env.at >= 0.5, env.t == 200


def tiger_reset(env, obs, rng):
    env.t, env.side = 0, rng.integers(2)


def tiger_step(env, action, obs, rng):
    """Tiger (Kaelbling et al. 1998): listening costs, and is right 85 times in 100."""
    env.t += 1
    if action < 2:
        return -100.0 if action == env.side else 10.0, True, False
    obs[env.side ^ (rng.random() < 0.15)] = 1
    return -1.0, False, env.t == 20


TELEVISION = grid("*S..#....", "###.#.##.", "....#.#..", ".####.#.#", "......#.G")


def television_reset(env, obs, rng):
    begin(env)
    obs[env.x] = obs[9 + env.y] = 1


def television_step(env, action, obs, rng):
    """A long way to the goal, at a cost for each step. A screen by the start shows noise."""
    cell = move(env, action)
    obs[env.x] = obs[9 + env.y] = 1
    if cell == SCREEN:
        for i in range(14, 20):
            obs[i] = rng.normal()
    return (cell == GOAL) - 0.005, cell == GOAL, env.t == 100


LEDGE = grid("c.S.........G", "~~~~~~~~~~~..")


def ledge_reset(env, obs, rng):
    begin(env)
    obs[0], obs[1] = env.x, env.y


def ledge_step(env, action, obs, rng):
    """A coin near the start ends the episode, as does the lava beside the way to the goal."""
    cell = move(env, action)
    obs[0], obs[1] = env.x, env.y
    reward = (cell == GOAL) + 0.1 * (cell == COIN) - 0.1 * (cell == LAVA)
    return reward, cell in (GOAL, COIN, LAVA), env.t == 50


def lock_reset(env, obs, rng):
    env.t = env.x = 0
    for i in range(2):
        env.code[i] = rng.integers(3)
    obs[0] = 1


def lock_step(env, action, obs, rng):
    """Two digits open a lock. Reading them costs, and shows them once. One input is noise."""
    env.t += 1
    obs[9] = rng.normal()
    if action == 3:
        obs[env.x] = obs[3 + env.code[0]] = obs[6 + env.code[1]] = 1
        return -0.1, False, env.t == 20
    if action == 4:
        obs[env.x] = 1
        return 0.0, False, env.t == 20
    is_right = action == env.code[env.x]
    env.x += 1
    obs[env.x] = 1
    if is_right and env.x == 1:
        return 0.0, False, env.t == 20
    return 1.0 if is_right else -0.5, True, False


def on_grid(reset, step, inputs, cells, **state):
    return task(reset, step, inputs, 4, {"map": cells}, x=0, y=0, **state)


PROBES = {
    "heaven-hell": Probe(on_grid(heaven_reset, heaven_step, 37, HEAVEN_HELL, side=0), 0, 1),
    "rooms": Probe(on_grid(rooms_reset, rooms_step, 7, ROOMS, has_key=False), 0, 1),
    "field": Probe(on_grid(field_reset, field_step, 30, FIELD), 0.17, 1),
    "ledge": Probe(on_grid(ledge_reset, ledge_step, 2, LEDGE), 0.1, 1),
    "rocks": Probe(task(rocks_reset, rocks_step, 10, 4, x=0, is_good=np.zeros(3, int)), 1, 2.45),
    "mountain-car": Probe(task(car_reset, car_step, 2, 3, at=0.0, speed=0.0), -200, -105),
}
SET_ASIDE = {
    "tiger": Probe(task(tiger_reset, tiger_step, 2, 3, side=0), -20, 5.2),
    "television": Probe(on_grid(television_reset, television_step, 20, TELEVISION), -0.5, 0.865),
    "lock": Probe(task(lock_reset, lock_step, 10, 5, x=0, code=np.zeros(2, int)), 0, 0.9),
}

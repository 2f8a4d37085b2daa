"""A DQN agent that learns to catch a falling ball with a paddle.

The games and the replay buffer are State of the agent. So the whole step is compiled, and a
checkpoint holds all that an exact resume needs.
"""

import itertools

import jax
import jax.numpy as jnp
import optax

import burnjax as bj
from burnjax import nn, ops, train

HEIGHT, WIDTH, ACTIONS = 8, 7, 3
GAMES, CAPACITY, BATCH = 16, 4096, 64
DISCOUNT, EXPLORATION_STEPS, TARGET_SHARE = 0.95, 500, 0.05


def new_games(key: jax.Array, count: int) -> jax.Array:
    """A game is the ball's row and column, and the paddle's column."""
    return jax.random.randint(key, (count, 3), 0, WIDTH).at[:, 0].set(0)


def play(games: jax.Array, actions: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Return the games after one move, their rewards, and which are over."""
    row, ball, paddle = games.T
    row, paddle = row + 1, jnp.clip(paddle + actions - 1, 0, WIDTH - 1)
    is_over = row == HEIGHT - 1
    return jnp.stack([row, ball, paddle], 1), is_over * jnp.where(ball == paddle, 1, -1), is_over


def observe(games: jax.Array) -> jax.Array:
    return ops.flatten(jax.nn.one_hot(games, max(HEIGHT, WIDTH)), 1)


class Agent(bj.Module):
    online: nn.Sequential
    target: nn.Sequential
    games: bj.State
    replay: bj.State  # Each row is a game and the action taken in it.


def act(agent: Agent, step: jax.Array) -> None:
    """Make an epsilon-greedy move in each game, and remember it."""
    games, epsilon = agent.games.value, jnp.maximum(1 - step / EXPLORATION_STEPS, 0.1)
    actions = jnp.where(
        jax.random.bernoulli(bj.next_key(), epsilon, (GAMES,)),
        jax.random.randint(bj.next_key(), (GAMES,), 0, ACTIONS),
        agent.online(observe(games)).argmax(1),
    )
    places = (step * GAMES + jnp.arange(GAMES)) % CAPACITY
    agent.replay.update(agent.replay.value.at[places].set(jnp.column_stack([games, actions])))
    games, _, is_over = play(games, actions)
    agent.games.update(jnp.where(is_over[:, None], new_games(bj.next_key(), GAMES), games))


def td_loss(agent: Agent, step: jax.Array) -> train.Output:
    filled = jnp.minimum((step + 1) * GAMES, CAPACITY)
    drawn = agent.replay.value[jax.random.randint(bj.next_key(), (BATCH,), 0, filled)]
    games, actions = drawn[:, :3], drawn[:, 3]
    following, rewards, is_over = play(games, actions)
    values = agent.online(observe(games))[jnp.arange(BATCH), actions]
    wanted = rewards + DISCOUNT * ~is_over * agent.target(observe(following)).max(1)
    return train.Output(optax.huber_loss(values, wanted), extras={"q_value": values})


def train_step(
    state: train.TrainState, step: jax.Array, key: jax.Array, update: train.Update
) -> tuple[train.TrainState, train.Output]:
    _, agent = bj.apply(act, state.model, step, key=key)
    state, output = update(state.replace(model=agent), td_loss, step, "online")
    agent = state.model
    target = optax.incremental_update(agent.online, agent.target, TARGET_SHARE)
    return state.replace(model=agent.replace(target=target)), output


def main(steps: int = 2000, **options) -> float:
    """Return the share of balls that the greedy policy catches."""
    first, second, games_key, test_key = jax.random.split(jax.random.key(0), 4)
    games = new_games(games_key, GAMES)
    network = nn.Sequential(
        nn.LinearConfig(observe(games).shape[1], 128).init(first),
        ops.relu,
        nn.LinearConfig(128, ACTIONS).init(second),
    )
    agent = Agent(network, network.fork(), bj.State(games), bj.State(jnp.zeros((CAPACITY, 4), int)))
    optimizers = {"online": optax.adam(3e-3)}
    learner = train.Learner(td_loss, optimizers, train_step=train_step, max_steps=steps, **options)
    agent = learner.fit(agent, itertools.count()).model  # A batch is just the step's number.

    games = new_games(test_key, 500)
    for _ in range(HEIGHT - 1):
        games, rewards, _ = play(games, agent.online(observe(games)).argmax(1))
    return float((rewards > 0).mean())


if __name__ == "__main__":
    print(f"The agent catches {main():.0%} of the balls.")

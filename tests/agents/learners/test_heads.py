"""The hand-derived slopes, compiled and in torch, against autograd of the papers' formulas."""

import pytest
import torch
from torch import distributions
from torch.distributions import kl_divergence

from tradesim.engine.settings import MarketSettings
from tradesim.market.forecast import ForecastRule
from tradesim.policies.band import NoTradeBand
from tradesim_agents.control.rules import SLOTS
from tradesim_agents.learners import dqn, losses
from tradesim_agents.learners.band_rule import BandRule, with_scores, with_target
from tradesim_agents.learners.distributions import Categorical, Draws, Gaussian
from tradesim_agents.learners.networks import Mlp
from tradesim_agents.learners.replay import Transitions

ROWS, ALL = 700, slice(None)
HELD = torch.tensor([-1.0, 0, 0.5])
pytestmark = pytest.mark.parametrize("compiled", [True, False], ids=["compiled", "torch"])


@pytest.fixture(autouse=True)
def seeded():
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        yield


def net(outputs, compiled):
    mlp = Mlp((4, 8, outputs), 1.0, torch.default_generator)
    mlp.weights.grad, mlp.passes = torch.zeros_like(mlp.weights), mlp.passes if compiled else None
    return mlp


def band(weight):
    return BandRule(HELD, 1, weight, 0.7, 0.3, NoTradeBand.from_rule(ForecastRule(0.7, 0.3)), -1.0, 0.5)


def observations(rows=ROWS):
    return torch.randn(rows, 4).index_copy(1, torch.tensor(1), HELD[torch.randint(3, (rows, 1))])


def actor_of(kind, compiled, weight):
    if kind is Categorical:
        return Categorical(net(3, compiled), band(weight), 2.0)
    return Gaussian(net(1, compiled), band(weight), MarketSettings.parse({"positions": "0,3"}))


def truth(actor, x):
    if isinstance(actor, Gaussian):
        return distributions.Normal(with_target(actor.net(x)[0], x, ALL, actor.band), actor.own.exp())
    logits = actor.net(x) + actor.own * (HELD[:, None] == x[:, 1])
    return distributions.Categorical(logits=with_scores(logits, x, ALL, actor.band).T)


def objective(actions, log_probabilities):
    values, advantages, returns = torch.randn(3, ROWS)
    samples = torch.stack([actions, log_probabilities, values, advantages, returns, torch.rand(ROWS).round() * 2])
    bus = torch.zeros(len(SLOTS))
    bus[losses.ENTROPY_COEF], bus[losses.KL_COEF] = 0.3, 0.4
    return losses.Objective(samples, bus, 0.2, torch.zeros(len(losses.MEASURES), ROWS))


@pytest.mark.parametrize("kind", [Categorical, Gaussian])
@pytest.mark.parametrize("weight", [0.0, 1.5], ids=["plain", "on a forecast"])
def test_an_actor_samples_its_own_distribution(compiled, kind, weight):
    actor, x, out = actor_of(kind, compiled, weight), observations(1).expand(20_000, 4), torch.empty(2, 20_000)
    actor.sample(x, Draws(actor.noise(1, 20_000, torch.default_generator), *out))
    expected, (actions, log_probabilities) = truth(actor, x), out
    torch.testing.assert_close(log_probabilities, expected.log_prob(actions))
    if kind is Categorical:
        assert (actions.long().bincount() / 20_000).tolist() == pytest.approx(expected.probs[0].tolist(), abs=0.01)
    else:
        assert (actions.mean(), actions.std()) == pytest.approx((expected.loc[0].item(), 0.368), abs=0.01)
        assert actor.for_env(torch.linspace(-2, 2, 5)).tolist() == [0, 0, 1.5, 3, 3]


@pytest.mark.parametrize("kind", [Categorical, Gaussian])
@pytest.mark.parametrize("weight", [0.0, 1.5], ids=["plain", "anchored on a forecast"])
def test_an_actor_has_the_clipped_objectives_gradient(compiled, kind, weight):
    actor, reference, x = actor_of(kind, compiled, weight), actor_of(kind, compiled, weight), observations()
    reference.own.data += 0.3
    now = truth(actor, x)
    actions = now.sample()
    goal = objective(actions.float(), now.log_prob(actions).detach() + 0.3 * torch.randn(ROWS))
    actor.learn(x, reference if weight else None, goal)

    _, old, _, advantages, _, weights = goal.samples
    ratio, kl = (now.log_prob(actions) - old).exp(), kl_divergence(now, truth(reference, x)) * bool(weight)
    loss = -torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages) - 0.3 * now.entropy() + 0.4 * kl
    means = [(weights * each).mean() for each in (1, loss, now.entropy(), kl, ratio - 1 - ratio.log())]
    of_weights, of_own = torch.autograd.grad(means[1], (actor.net.weights, actor.own))
    torch.testing.assert_close(actor.net.weights.grad, of_weights, atol=1e-5, rtol=1e-4)
    torch.testing.assert_close(goal.measures.sum(1), torch.stack([*means, of_own]), atol=1e-5, rtol=1e-4)


def test_the_critic_has_the_clipped_value_losss_gradient(compiled):
    critic, x, goal = net(1, compiled), observations(), objective(*torch.zeros(2, ROWS))
    critic.learn(x, losses.value_slopes, goal.samples, 1.0, 0.5, goal.measures)
    (values,), (_, _, old, _, returns, weights) = critic(x), goal.samples
    worse = torch.maximum((values - returns) ** 2, (old + (values - old).clamp(-1, 1) - returns) ** 2)
    loss = 0.5 * (weights * 0.5 * worse).mean()
    found = goal.measures[losses.LOSS].sum(), critic.weights.grad
    torch.testing.assert_close(found, (loss, *torch.autograd.grad(loss, critic.weights)))


@pytest.mark.parametrize("weight", [0.0, 1.5], ids=["plain", "anchored on a forecast"])
def test_dqn_has_the_double_dueling_targets_gradient(compiled, weight):
    def q(mlp, x):
        advantages = with_scores(mlp(x)[:-1], x, ALL, band(weight))
        return (mlp(x)[-1] + advantages - advantages.mean(0)).T

    model, target, reference = (net(4, compiled) for _ in range(3))
    actions, (returns, discounts, weights), bonus = (
        torch.randint(3, (ROWS, 1)),
        torch.rand(3, ROWS, 1),
        torch.rand(3, 1),
    )
    parts = observations(), observations(), torch.rand(ROWS, 3), actions.float(), returns, discounts, weights
    batch = Transitions(*torch.cat(parts, 1).split([part.shape[1] for part in parts], 1))
    x, following, measures = batch.observations, batch.following, torch.empty(3, ROWS)
    near = reference.run(x) if weight else measures[:0]
    terms = weights[:, 0], bonus, torch.tensor(2.0), torch.tensor(0.4), measures
    model.learn(
        x, dqn.td_slopes, batch, band(weight), dqn.Lesson(model.run(following), target.run(following), near, *terms)
    )

    later = q(target, following).gather(1, q(model, following).argmax(1, keepdim=True)).detach()
    errors = (returns + batch.taken @ bonus) / 2 + discounts * later - q(model, x).gather(1, actions)
    log_p, log_q = ((q(each, x) / dqn.TEMPERATURE).log_softmax(1) for each in (model, reference))
    loss = (0.5 * weights * errors**2).mean() + 0.4 * (log_p.exp() * (log_p - log_q)).sum(1).mean() * bool(weight)
    found = measures[dqn.ERROR], measures[dqn.LOSS].sum(), model.weights.grad
    expected = errors[:, 0], loss, *torch.autograd.grad(loss, model.weights)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)

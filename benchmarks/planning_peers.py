"""Other solvers of a `real_models.Problem`. Each lists the settings that are worth trying.

`run` gives the values or the gain. Building a solver's own form of the model is not timed.
"""

import itertools
import time

import numpy as np
from scipy import sparse
from scipy.sparse import linalg

SMALL = 3000  # States, up to which a dense matrix is worth trying
PATIENCE = 20  # Seconds, after which policy iteration gives what it has


class PolicyIteration:
    """As one writes it in NumPy and SciPy. Every policy of an undiscounted model here ends."""

    name = "SciPy"

    def __init__(self, problem, allowed):
        self.problem, self.allowed = problem, allowed
        self.settings = [{"solver": "dense"}] * (len(problem.R) <= SMALL)
        if sparse.issparse(problem.P):
            rows = problem.P[:: problem.R.shape[1]].tocoo()
            far = np.abs(rows.row - rows.col) > 1000
            self.settings += [{"solver": "sparse"}] * (
                (np.mean(far) < 0.6 and len(rows.data) < 4.5 * len(problem.R))
                or len(problem.R) <= SMALL
            )
            if problem.discount:
                self.settings += [{"solver": "BiCGSTAB", "share": x} for x in (0.3, 0.1, 0.01)]

    def prepare(self):
        pass

    def solved(self, P, b, guess, solver, share=0.0):
        discount = self.problem.discount
        if solver == "dense":
            return np.linalg.solve(
                np.eye(len(b)) - discount * (P.toarray() if sparse.issparse(P) else P), b
            )
        A = sparse.eye_array(len(b)) - (discount or 1) * P
        if solver == "BiCGSTAB":
            return guess + linalg.bicgstab(A, b - A @ guess, rtol=share)[0]
        if discount is None:  # The gain takes the place of state 0's bias.
            A = sparse.hstack([np.ones((len(b), 1)), A.tocsc()[:, 1:]])
        return linalg.spsolve(A.tocsc(), b)

    def run(self, **settings):
        P, R, discount = self.problem.P, self.problem.R, self.problem.discount
        states = np.arange(len(R))
        policy, values = R.argmax(1), np.zeros(len(R))
        deadline = time.perf_counter() + PATIENCE
        while time.perf_counter() < deadline:
            values = self.solved(
                P[states * R.shape[1] + policy], R[states, policy], values, **settings
            )
            answer = values if discount else values[:1].copy()
            values[0] *= discount is not None
            q = R + (discount or 1) * (P @ values).reshape(R.shape)
            best = q.argmax(1)
            better = q[states, best] > q[states, policy] + 1e-12 * np.abs(values)
            if "share" in settings:
                leak = max(1 - discount, 0.1 / len(R) ** 0.5) if discount == 1 else 1 - discount
                if (np.abs(q[states, best] - values) <= leak * self.allowed).all():
                    break
            elif not better.any():
                break
            policy = np.where(better, best, policy)
        return answer


class QuantEcon:
    name = "QuantEcon"

    def __init__(self, problem, allowed):
        from quantecon.markov import DiscreteDP

        self.settings = []
        if problem.discount not in (1, None):
            legal = np.flatnonzero(-np.inf < problem.R)
            pairs = np.divmod(legal, problem.R.shape[1])
            self.model = DiscreteDP(
                problem.R.ravel()[legal], problem.P[legal], problem.discount, *pairs
            )
            self.settings = [{"method": "pi"}] * (len(problem.R) <= SMALL) + [
                {"method": "mpi", "k": k, "epsilon": loose * allowed.min()}
                for k in (2, 5, 20, 50, 200)
                for loose in (2, 20, 200)
            ]

    def prepare(self):
        pass

    def run(self, **settings):
        return self.model.solve(max_iter=20_000, **settings).v


class MdpSolver:
    name = "mdpsolver"

    def __init__(self, problem, allowed):
        P, (states, actions) = sparse.csr_array(problem.P), problem.R.shape
        self.discount, self.settings = problem.discount, []
        if problem.discount in (1, None):  # It has no discount 1, and its average reward iterates.
            return
        legal = [np.flatnonzero(row > -np.inf) for row in problem.R]
        ends, data, columns = P.indptr.tolist(), P.data.tolist(), P.indices.tolist()
        pairs = [(state * actions + legal[state]).tolist() for state in range(states)]
        self.lists = {
            "rewards": [problem.R[state, legal[state]].tolist() for state in range(states)],
            "tranMatProbs": [[data[ends[i] : ends[i + 1]] for i in own] for own in pairs],
            "tranMatColumns": [[columns[ends[i] : ends[i + 1]] for i in own] for own in pairs],
        }
        methods = [
            {"parIterLim": k, "parallel": x}
            for k, x in itertools.product((3, 20, 100), (True, False))
        ]
        self.settings = [
            {**method, "tolerance": loose * float(allowed.min())}
            for method in (*methods, {"update": "gs", "parIterLim": 20})
            for loose in (1, 10, 100)
        ]

    def prepare(self):
        """A solved model starts from its last answer."""
        import mdpsolver

        self.model = mdpsolver.model()
        self.model.mdp(self.discount, **self.lists)

    def run(self, **settings):
        self.model.solve(makeFinalCheck=False, **settings)
        return np.array(self.model.getValueVector())


PEERS = PolicyIteration, QuantEcon, MdpSolver

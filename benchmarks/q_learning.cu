// Epsilon-greedy Q-learning, written by hand with a run in each thread.
// The benchmark defines the sizes S, A, K, STARTS and BLOCK; LIMIT, DISCOUNT, ALPHA and
// EPSILON; and IN_SHARED_MEMORY.

__device__ inline void philox(unsigned seed, unsigned step, unsigned out[4]) {
    unsigned x0 = step, x1 = 0, x2 = 0, x3 = 0, k0 = seed, k1 = 0;
#pragma unroll
    for (int round = 0; round < 10; round++) {
        unsigned y0 = __umulhi(x2, 0xCD9E8D57u) ^ x1 ^ k0, y2 = __umulhi(x0, 0xD2511F53u) ^ x3 ^ k1;
        x1 = x2 * 0xCD9E8D57u, x3 = x0 * 0xD2511F53u, x0 = y0, x2 = y2;
        k0 += 0x9E3779B9u, k1 += 0xBB67AE85u;
    }
    out[0] = x0, out[1] = x1, out[2] = x2, out[3] = x3;
}

struct __align__(8) Outcome {
    int destination;  // Twice the next state, plus 1 if the episode ends
    float reward;
};

struct __align__(A % 4 == 0 ? 16 : A % 2 == 0 ? 8 : 4) Row {
    float q[A];
};

__device__ inline float best_of(const Row& row) {
    float best = row.q[0];
#pragma unroll
    for (int a = 1; a < A; a++) best = fmaxf(best, row.q[a]);
    return best;
}

extern "C" __global__ void __launch_bounds__(BLOCK)
kernel(int steps, const float* __restrict__ cumulative, const Outcome* __restrict__ outcomes,
       const int* __restrict__ starts, Row* __restrict__ tables) {
    unsigned run = blockIdx.x * BLOCK + threadIdx.x, words[4];
    Row* result = tables + (size_t)run * S;
#if IN_SHARED_MEMORY
    __shared__ Row shared[S][BLOCK];
#define ROW(state) shared[state][threadIdx.x]
#else
#define ROW(state) result[state]
#endif
    for (int s = 0; s < S; s++) ROW(s) = Row{};

    philox(run, ~0u, words);
    int state = starts[__umulhi(words[0], STARTS)], time = 0;
    Row row = ROW(state);
    for (int step = 0; step < steps; step++) {
        philox(run, step, words);
        bool explore = words[0] * 0x1p-32f < EPSILON;
        float best = best_of(row), estimate = 0;
        int candidates = 0, action = 0, k = 0;
#pragma unroll
        for (int a = 0; a < A; a++) candidates += explore || row.q[a] == best;
        int left = __umulhi(words[1], candidates);
#pragma unroll
        for (int a = 0; a < A; a++)
            if ((explore || row.q[a] == best) && left-- == 0) action = a, estimate = row.q[a];

        int pair = state * A + action;
#pragma unroll
        for (int j = 0; j < K - 1; j++) k += (words[2] >> 8) * 0x1p-24f >= cumulative[pair * K + j];
        Outcome outcome = outcomes[pair * K + k];
        int reached = outcome.destination >> 1, ended = outcome.destination & 1;
        row = ROW(reached);
        float target = outcome.reward + (ended ? 0 : DISCOUNT * best_of(row));
        ROW(state).q[action] = estimate + ALPHA * (target - estimate);

        bool done = ended || ++time >= LIMIT, stale = done || reached == state;
        state = done ? starts[__umulhi(words[3], STARTS)] : reached;
        if (done) time = 0;
        if (stale) row = ROW(state);
    }
#if IN_SHARED_MEMORY
    for (int s = 0; s < S; s++) result[s] = ROW(s);
#endif
}

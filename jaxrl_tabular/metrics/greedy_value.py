

def greedy_values(mdp, q, guess, tolerance):
    return guess

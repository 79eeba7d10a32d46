def step(weight, rate):
    return weight + rate

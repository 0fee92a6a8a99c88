"""The normalising constant (mass) of a model's prior: proved, estimated or refused."""

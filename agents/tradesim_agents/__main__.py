"""`python -m tradesim_agents` is the `tradesim` script, in the form that `torchrun -m` launches."""

from tradesim_agents.cli import main

if __name__ == "__main__":
    main()

"""The paper-trading loop, which acts on bars as they arrive, with an account per symbol or one for a portfolio."""

"""Secondary goals: their evidence, their analysis, and the test of guardrails."""

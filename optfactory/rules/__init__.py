"""Update rules, each written once. Imports no framework."""

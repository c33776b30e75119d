"""`optfactory schema`."""

from optfactory.cli.output import print_json


def schema() -> None:
    """Write the JSON Schema of recipes, with installed plugins included."""
    from optfactory.recipe.schema import recipe_schema

    print_json(recipe_schema())

"""`optfactory schema`."""

from optfactory.cli.output import print_json


def schema() -> None:
    """Write the JSON Schema of recipes. It covers installed plugins too."""
    from optfactory.recipe.schema import recipe_schema

    print_json(recipe_schema())

"""How a model's graph is made: from a file, or from another model by a transform.

Once the cache holds a recipe's signature, its graph is made only if something asks for it. So the transforms are
imported where they are used.
"""

from rillet.driver.recipes.files import FromFile
from rillet.driver.recipes.recipe import Recipe, Signature
from rillet.driver.recipes.stateful import FedBack, Pulsed

__all__ = ["FedBack", "FromFile", "Pulsed", "Recipe", "Signature"]

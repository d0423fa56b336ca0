"""Says why the cache has no entry for a kernel, when it has one that is nearly right."""

from kbuild.engine.cache_keys import Recipes
from kbuild.engine.plan import StaleKernel
from kbuild.store.cache import Cache
from kbuild.store.entry import Label

NEAR_MISS = "the cache's nearest entry differs in"


def near_miss(kernel: StaleKernel, recipes: Recipes, cache: Cache | None) -> str:
    """Empty if the cache has no entry of the kernel's name, or has the very one."""
    backends = kernel.route.backends

    def differences(label: Label) -> list[str]:
        if label.backend not in backends:
            return ["backend"]
        wanted = recipes.key_parts(label.backend, kernel.route, kernel.source.digest)
        return sorted(part for part in {*wanted, *label.parts} if wanted.get(part) != label.parts.get(part))

    labels = cache.labels_of(kernel.source.name) if cache else []
    nearest = min(labels, key=lambda label: (label.backend not in backends, len(differences(label))), default=None)
    if not nearest or not (parts := differences(nearest)):
        return ""
    return (
        f"{NEAR_MISS} {', '.join(parts)}: {nearest.backend} built it for {nearest.target}, in kbuild {nearest.release}"
    )

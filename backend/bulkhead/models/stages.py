"""Pipeline parallelism: which layers a stage holds."""

from bulkhead.errors import InvalidArgument
from bulkhead.models.description import Description


def check_stages(model: Description, stages: int) -> None:
    if stages > len(model.layers):
        raise InvalidArgument(
            f"pipeline_parallel_size is {stages}, but this model has only {len(model.layers)} layers and "
            "each stage needs one"
        )


def layers_of(model: Description, stage: int, stages: int) -> range:
    """The last stage also has the output layer, and so fewer of the others.

    That layer counts for half of its weights, since all but one of a prompt's tokens skip it.
    """
    check_stages(model, stages)
    count, experts = len(model.layers), model.layers[-1].experts
    sizes = [sum(projection.sections) * projection.inputs for projection in model.projections()]
    mixture = 3 * experts.count * experts.inner_size * model.hidden_size if experts else sum(sizes[2:])
    head = model.vocab_size * model.output_size / (sum(sizes[:2]) + mixture) / 2
    last = max(1, round((count + head) / stages - head))
    if stage == stages - 1:
        return range(count - last if stage else 0, count)
    before = count - last
    return range(before * stage // (stages - 1), before * (stage + 1) // (stages - 1))

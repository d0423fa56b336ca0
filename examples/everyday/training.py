"""The step that the everyday models share, as MindSpore's tutorials write it."""

import mindspore as ms


def step_of(loss_of, optimizer):
    gradient = ms.value_and_grad(loss_of, None, optimizer.parameters)

    def step(*batch):
        loss, gradients = gradient(*batch)
        optimizer(gradients)
        return loss

    return step

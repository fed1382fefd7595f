"""Accuracy and time of network sparsification, compared with other methods. Test images are used only for scoring."""

import copy
import resource
import tempfile
import time
import warnings
from functools import cache, partial
from pathlib import Path

import resolvent as rv
from benchmarks.harness import format_duration, measure_median_seconds, print_header, print_row, time_call

EPOCHS = 4


def _get_data_directory(arguments):
    if arguments.data is None:
        raise SystemExit("this suite needs --data DIRECTORY, containing cifar10, cifar10_resnet20 and imagenet_sample")
    # The published solver truncates its projection, which causes a ConvergenceWarning.
    warnings.simplefilter("ignore", rv.ConvergenceWarning)
    return arguments.data


def _create_methods(model, inputs):
    """Return, for each method name, a function from the sparsity to the sparse model."""
    from benchmarks.networks import baselines

    batches = inputs[:4096].split(64)
    get_surgeon = cache(lambda: baselines.BrainSurgeon(model, batches))
    return {
        "auto": partial(rv.nn.sparsify, model, batches),
        "magnitude": partial(baselines.prune_by_magnitude, model, batches),
        "surgeon": lambda sparsity: get_surgeon().prune(sparsity),
        **{name: partial(rv.nn.sparsify, model, batches, method=name) for name in ("sis", "convex")},
    }


def benchmark_sparsify(arguments):
    """Sparsify ResNet-20 at five sparsities, and fine-tune it at 90 % and above. `--forms` selects methods."""
    import torch

    from benchmarks.networks import baselines, cifar

    data_directory = _get_data_directory(arguments)
    model = cifar.load_pretrained(data_directory)
    inputs, _ = cifar.load_images(data_directory, "train_6000")
    test = cifar.load_images(data_directory, "test_2000")
    methods = _create_methods(model, inputs)
    print_header("method", "sparsity", "accuracy", "CPU time", f"accuracy after {EPOCHS} epochs")
    print_row("dense", "0 %", f"{cifar.compute_accuracy(model, *test):.2f}", "", "")
    for name in arguments.forms or ("auto", "magnitude", "surgeon", "sis"):
        for sparsity in 0.7, 0.8, 0.9, 0.95, 0.98:
            start_time = time.process_time()
            sparse = methods[name](sparsity)
            finetuned_accuracy = ""
            cells = f"{cifar.compute_accuracy(sparse, *test):.2f}", format_duration(time.process_time() - start_time)
            if name in ("sis", "convex"):
                recalibrated = baselines.update_batch_norm(copy.deepcopy(sparse), inputs[:4096].split(64))
                cells = (
                    f"{cells[0]} ({cifar.compute_accuracy(recalibrated, *test):.2f} with fresh batch-norm statistics)",
                    cells[1],
                )
            if sparsity >= 0.9:
                torch.manual_seed(0)
                sparse, teacher = (
                    network.to(memory_format=torch.channels_last)
                    for network in (sparse, cifar.load_pretrained(data_directory))
                )
                sparse = rv.nn.finetune(sparse, cifar.create_augmented_loader(inputs), epochs=EPOCHS, teacher=teacher)
                finetuned_accuracy = f"{cifar.compute_accuracy(sparse, *test):.2f}"
            print_row(name, f"{100 * baselines.compute_sparsity(sparse):.1f} %", *cells, finetuned_accuracy)


def _print_size_and_latency(model, sparse, batch):
    import safetensors.torch

    with tempfile.TemporaryDirectory() as directory:
        sizes = len(safetensors.torch.save(model.state_dict())), rv.nn.save_sparse(sparse, Path(directory, "export"))
    print_header("model", "file", f"latency of {len(batch)} samples")
    for name, size, seconds in zip(("dense", "sparse"), sizes, rv.nn.measure_latency([model, sparse], batch, 3)):
        print_row(name, f"{size / 1e6:.3g} MB", format_duration(seconds))


def benchmark_sparsify_speed(arguments):
    """Measure the wall time for ResNet-20 at 90 % sparsity, with 128 and 4096 calibration images."""
    from benchmarks.networks import cifar

    data_directory = _get_data_directory(arguments)
    model = cifar.load_pretrained(data_directory)
    inputs, _ = cifar.load_images(data_directory, "train_6000")
    test = cifar.load_images(data_directory, "test_2000")
    rv.nn.sparsify(model.linear, [model.linear.weight.detach()])
    print_header("method", "calibration images", "accuracy", "time")
    for count in 128, 4096:
        methods = _create_methods(model, inputs[:count])
        for name in arguments.forms or ("surgeon", "auto"):
            seconds, sparse = time_call(partial(methods[name], 0.9))
            print_row(name, count, f"{cifar.compute_accuracy(sparse, *test):.2f}", format_duration(seconds))
    _print_size_and_latency(model, sparse, inputs[:64])


def benchmark_sparsify_solvers(arguments):
    """Solve the convex problem of one ReLU layer with eight mini-batches, to an accuracy of 1 %."""
    import numpy as np

    from benchmarks.networks import layer_problem

    warnings.simplefilter("ignore", rv.ConvergenceWarning)
    print_header("units x inputs x samples", "solver", "time", "l1 norm against the optimum", "largest error / η")
    for shape in (8, 32, 256), (64, 256, 4096):
        problem = layer_problem.LayerProblem(*shape)
        optimal_norm = np.abs(problem.solve(rv.nn.Recipe("graph", 0, False, tol=1e-5, max_iter=20_000))[0]).sum()
        solvers = {name: partial(problem.solve, name) for name in ("convex", "sis")}
        if shape[0] < 10:
            solvers |= {f"CVXPY, {name}": partial(problem.solve_with_cvxpy, name) for name in ("SCS", "CLARABEL")}
        for name, solve in solvers.items():
            solve()
            seconds, (weight, bias) = time_call(solve)
            cells = f"{np.abs(weight).sum() / optimal_norm:.3f}", f"{problem.compute_max_error(weight, bias):.3f}"
            print_row(
                " x ".join(map(str, shape)), name, format_duration(measure_median_seconds(solve, seconds)), *cells
            )


def benchmark_sparsify_resnet50(arguments):
    """Sparsify timm's ResNet-50 to 80 %. Calibrate on every second image of imagenet_sample, and score on the rest."""
    import PIL.Image
    import timm
    import torch

    from benchmarks.networks import baselines

    files = sorted(_get_data_directory(arguments).glob("imagenet_sample/*.jpg"))
    model = timm.create_model("resnet50.a1_in1k", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))

    def generate_batches(paths):
        for start in range(0, len(paths), 10):
            yield torch.stack([transform(PIL.Image.open(path).convert("RGB")) for path in paths[start : start + 10]])

    @torch.no_grad()
    def predict_classes(network):
        return torch.cat([network(batch).argmax(1) for batch in generate_batches(files[1::2])])

    start_time = time.process_time()
    sparse, report = rv.nn.sparsify_with_report(model, generate_batches(files[::2]), 0.8)
    seconds = time.process_time() - start_time
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    print(f"{report}\n\n{report.samples} samples kept, CPU time {seconds:.0f} s, peak memory {peak:.2f} GB")
    print_header("method", "sparsity", "top-1 agreement")
    expected = predict_classes(model)
    for name, network in (
        ("auto", sparse),
        ("magnitude", baselines.prune_by_magnitude(model, generate_batches(files[::2]), 0.8)),
    ):
        agreement = (predict_classes(network) == expected).double().mean()
        print_row(name, f"{100 * baselines.compute_sparsity(network):.1f} %", f"{100 * agreement:.1f} %")
    _print_size_and_latency(model, sparse, next(generate_batches(files)))


SUITES = {
    "sparsify": benchmark_sparsify,
    "sparsify_speed": benchmark_sparsify_speed,
    "sparsify_solvers": benchmark_sparsify_solvers,
    "sparsify_resnet50": benchmark_sparsify_resnet50,
}

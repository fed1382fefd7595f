"""Learn the total-variation weight from pairs of clean and noisy images, by differentiating through the solver."""

import skimage.data
import torch

import resolvent as rv

NOISE = 0.08


def create_pair(photograph, size):
    """Return a `size` x `size` crop of `photograph` and a noisy copy of it."""
    clean = torch.tensor(photograph[100 : 100 + size, 100 : 100 + size] / 255, dtype=torch.float32)
    return clean, clean + NOISE * torch.randn_like(clean)


def compute_mean_psnr(pairs, weight):
    """Return the mean PSNR in dB of the noisy images in `pairs`, after denoising with `weight`."""
    errors = [((rv.denoise(noisy, weight=weight).x - clean) ** 2).mean() for clean, noisy in pairs]
    return -10 * torch.stack(errors).log10().mean()


def main(size=128, step_count=12):
    torch.manual_seed(0)
    training_pairs = [create_pair(skimage.data.camera(), size), create_pair(skimage.data.coins(), size)]
    validation_pairs = [create_pair(skimage.data.astronaut()[..., 1], size)]

    # Optimising the logarithm keeps the weight positive. Rprop uses only the gradient's sign, and needs no tuning.
    log_weight = torch.tensor(0.005).log().requires_grad_()
    optimiser = torch.optim.Rprop([log_weight], lr=0.4)
    for step in range(step_count):
        optimiser.zero_grad()
        psnr = compute_mean_psnr(training_pairs, log_weight.exp())
        (-psnr).backward()
        print(f"step {step:2}: weight {log_weight.exp().item():.4f}, {psnr.item():.2f} dB")
        optimiser.step()

    weight = log_weight.exp().item()
    initial_psnr = compute_mean_psnr(validation_pairs, 0.005)
    final_psnr = compute_mean_psnr(validation_pairs, weight)
    print(f"A held-out image: {initial_psnr:.2f} dB at first, {final_psnr:.2f} dB now")
    return weight, training_pairs


if __name__ == "__main__":
    main()

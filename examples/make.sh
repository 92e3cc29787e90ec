#!/usr/bin/env bash
# Remakes examples/attacked from examples/clean. Run it from the repository's root.
set -euo pipefail
out=$(mktemp -d)

attack() {
    pixelwall attack "$1" "examples/clean/$2.png" --out "$out/$2" "${@:3}"
    cp "$out/$2/$2.png" examples/attacked/
}

attack m-attack coffee --model facebook/dinov2-small --target examples/clean/cat.png --steps 100
attack foa rocket --model facebook/dinov2-small --target examples/clean/astronaut.png --steps 100
attack pgd astronaut --model timm/vit_base_patch16_224.augreg2_in21k_ft_in1k --eps 8 --steps 20 --no-crop
attack feature-matching cat --model HuggingFaceTB/SmolVLM-256M-Instruct --target examples/clean/rocket.png --steps 40

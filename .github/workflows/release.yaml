# Publishes the wheel, the images and the chart when a tag such as v0.1.0 is pushed.
# The wheel is attached to the GitHub release, and the rest goes to the repository owner's registry.
name: release

on:
  push:
    tags: ["v[0-9]+.[0-9]+.[0-9]+"]

permissions:
  contents: read

jobs:
  wheel:
    runs-on: ubuntu-24.04
    outputs:
      version: ${{ steps.names.outputs.version }}
      registry: ${{ steps.names.outputs.registry }}
    steps:
      - uses: actions/checkout@v5
        with: {persist-credentials: false}
      - id: names
        run: |
          echo "version=${GITHUB_REF_NAME#v}" >>"$GITHUB_OUTPUT"
          echo "registry=ghcr.io/${GITHUB_REPOSITORY_OWNER,,}" >>"$GITHUB_OUTPUT"
      - run: pipx run build
      - name: Check that the tag is the version of the package and of the chart
        run: |
          test -f "dist/chiasm-${GITHUB_REF_NAME#v}-py3-none-any.whl"
          test "$(yq .version helm/chiasm/Chart.yaml)" = "${GITHUB_REF_NAME#v}"
      - uses: actions/upload-artifact@v4
        with: {name: dist, path: dist}

  images:
    needs: wheel
    runs-on: ubuntu-24.04
    permissions: {contents: read, packages: write}
    strategy:
      matrix:
        include:
          - {name: chiasm-gateway, target: gateway, command: chiasm-gateway}
          - {name: chiasm-cpu, target: cpu, command: chiasm-encoder}
          - {name: chiasm, target: gpu, command: chiasm-encoder, cuda: 13}
          - {name: chiasm-cuda12, target: gpu, command: chiasm-encoder, cuda: 12}
    env:
      IMAGE: ${{ needs.wheel.outputs.registry }}/${{ matrix.name }}:${{ needs.wheel.outputs.version }}
    steps:
      - uses: actions/checkout@v5
        with: {persist-credentials: false}
      - name: Make room for CUDA's libraries
        if: matrix.cuda
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - run: docker build --target ${{ matrix.target }} --build-arg CUDA=${{ matrix.cuda }} --tag "$IMAGE" .
      - run: docker run --rm --read-only --tmpfs /tmp "$IMAGE" ${{ matrix.command }} --help
      - name: Check that torch loads, and is built for this image's CUDA
        if: matrix.target != 'gateway'
        run: |
          found=$(docker run --rm --read-only --tmpfs /tmp "$IMAGE" python -c 'import torch; print(torch.version.cuda)')
          test "${found%%.*}" = "${{ matrix.cuda || 'None' }}"
      - env:
          TOKEN: ${{ github.token }}
        run: |
          docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$TOKEN"
          docker push "$IMAGE"

  # Last, so that no chart names an image that is missing.
  publish:
    needs: [wheel, images]
    runs-on: ubuntu-24.04
    permissions: {contents: write, packages: write}
    env:
      GH_TOKEN: ${{ github.token }}
      REGISTRY: ${{ needs.wheel.outputs.registry }}
      VERSION: ${{ needs.wheel.outputs.version }}
    steps:
      - uses: actions/checkout@v5
        with: {persist-credentials: false}
      - uses: actions/download-artifact@v5
        with: {name: dist, path: dist}
      - name: Publish the chart, with this registry as its default
        run: |
          sed -i "s|^  registry: \"\"$|  registry: $REGISTRY|" helm/chiasm/values.yaml
          helm package helm/chiasm --destination dist
          helm registry login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$GH_TOKEN"
          helm push "dist/chiasm-$VERSION.tgz" "oci://$REGISTRY/charts"
      - run: gh release create "$GITHUB_REF_NAME" dist/* --verify-tag --generate-notes

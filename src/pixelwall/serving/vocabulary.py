"""The words of the OpenAI, Anthropic, Ollama, vLLM, llama.cpp and transformers APIs that carry no pixels.

One list serves all routes, because the servers accept one another's shapes. Numbers, booleans and empty
values need no entry: they cannot hold a picture.
"""


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


REQUEST_FIELDS = _words(
    """
    model user metadata stop stream_options logit_bias response_format tool_choice functions function_call
    audio modalities moderation reasoning reasoning_effort verbosity service_tier safety_identifier suffix
    prompt_cache_key prompt_cache_options prompt_cache_retention web_search_options encoding_format text
    include truncation context_management background_options access_programs storage_routing

    stop_sequences thinking output_config output_format cache_control inference_geo speed diagnostics betas
    anthropic_version anthropic_beta user_profile_id workspace_id

    options format keep_alive think template context name

    stop_token_ids allowed_token_ids bad_words structured_outputs structural_tag guided_json guided_regex
    guided_choice guided_grammar guided_decoding_backend guided_whitespace_pattern chat_template
    request_id cache_salt truncation_side repetition_detection embed_dtype endianness tokens input_type

    grammar grammar_triggers json_schema samplers dry_sequence_breakers lora reasoning_format response_fields
    preserved_tokens generation_config regex ebnf stop_regex provider models route transforms usage
    """
)

TEMPLATE_OPTIONS = _words(
    """
    enable_thinking thinking thinking_budget thinking_mode reasoning reasoning_effort preserve_thinking
    clear_thinking keep_all_reasoning add_vision_id date_string model_identity custom_instructions
    """
)
"""transformers hands `chat_template_kwargs` to the processor, where others replace or resize the images."""

PART_FIELDS = _words(
    """
    role name id call_id status phase detail cache_control prompt_cache_breakpoint annotations citations
    logprobs refusal parsed tool_calls tool_call_id function_call tool_name tool_use_id toolset_name caller
    namespace arguments parsed_arguments reasoning reasoning_content reasoning_details thinking
    thinking_blocks signature encrypted_content provider_specific_fields title stdout stderr outcome
    """
)
"""Allowed in any message, item or part."""

IMAGE_TYPES = {
    "image_url": _words(""),
    "input_image": _words(""),
    "computer_screenshot": _words(""),
    "image": _words("transformations"),
    "image_generation_call": _words("action background output_format quality revised_prompt size"),
}
"""Types that must hold an image, and the further fields that each may have."""

PART_TYPES = {
    **IMAGE_TYPES,
    **dict.fromkeys(
        _words(
            """
            message content text input_text output_text summary_text reasoning_text refusal reasoning
            thinking function_call function_call_output custom_tool_call_output tool_result tool_reference
            local_shell_call_output apply_patch_call_output web_search_tool_result additional_tools
            search_result shell_call_output
            """
        ),
        _words(""),
    ),
    **dict.fromkeys(_words("tool_use server_tool_use custom_tool_call"), _words("input")),
    **dict.fromkeys(_words("web_search_call local_shell_call shell_call"), _words("action environment")),
    **dict.fromkeys(_words("tool_search_call tool_search_output"), _words("execution")),
    "redacted_thinking": _words("data"),
    "web_search_result": _words("url page_age"),
    "file_search_call": _words("queries results"),
    "computer_call": _words("action actions pending_safety_checks"),
    "computer_call_output": _words("acknowledged_safety_checks"),
    "apply_patch_call": _words("operation"),
}

HOSTED_TOOLS = ("image_generation", "code_interpreter", "code_execution", "mcp", "web_fetch", "video_read")
"""Beginnings of the types of tools that run on the upstream and can show the model pictures there."""

UNSCANNABLE = _words(
    """
    image image_pil image_embeds prompt_embeds video_embeds audio_embeds video video_url audio_url
    input_audio file file_id previous_response_id conversation
    """
)
"""Refused even as a number, which could name something that the upstream holds."""
